"""All of brew-cdc's logic, in sub-packages by stage."""
