"""Getting replies: the server, the requests that it takes, and what to do when it fails."""
