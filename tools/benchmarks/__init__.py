"""The measurements of docs/performance.md. Where there is a peer, it is measured in the same run."""
