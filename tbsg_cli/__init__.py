"""The `tbsg` command: parse, call, print. Heavy imports happen inside the commands, so that --help is instant."""
