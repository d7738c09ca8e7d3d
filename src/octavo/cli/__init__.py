"""The command line. Each command is a module with `run(prog, argv)`."""
