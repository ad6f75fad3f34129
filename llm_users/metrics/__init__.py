"""Records in; figures, verdicts and answers out. Nothing here reads or writes a file or a socket."""
