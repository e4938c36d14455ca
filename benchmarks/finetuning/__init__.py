"""This package measures fine-tuning: its speed, its quality, its memory and its use of a link."""
