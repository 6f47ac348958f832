"""`brew-cdc demo`: the real worker between a simulated source and embedded servers."""
