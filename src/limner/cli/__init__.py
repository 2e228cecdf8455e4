"""The `limner` command. Each command imports its heavy dependencies when it runs, which keeps start-up fast."""
