"""The GitHub Actions workflows, and the steps that they run. The core does not import it."""
