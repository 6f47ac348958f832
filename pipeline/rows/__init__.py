"""From changes to anonymized, collapsed rows. No I/O."""
