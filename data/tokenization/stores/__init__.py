"""The stages that write token stores and their indexes."""
