"""`python -m aipw_theory` is the `aipw-theory` command."""

from aipw_theory.cli import main

if __name__ == "__main__":
    main(prog_name="aipw-theory")
