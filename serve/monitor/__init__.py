"""Watches training runs for signs that the policy is gaming its reward."""
