"""One module per command. They import their logic late, so that `--help` answers at once."""
