"""The `tbsg` command, from a clone: `python cli.py`. The commands are in `tbsg_cli`."""

from tbsg_cli.main import main

if __name__ == "__main__":
    main()
