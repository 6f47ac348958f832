"""The Faust app: wiring only."""
