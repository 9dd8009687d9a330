"""From records to tokens and labels."""
