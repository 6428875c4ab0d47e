"""Plain data, which every layer above shares: cases, arms, results, changes and causes."""
