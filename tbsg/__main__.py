"""`python -m tbsg`"""

from tbsg_cli.main import main

main()
