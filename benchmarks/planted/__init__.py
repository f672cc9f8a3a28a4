"""How many bugs the audit finds when they are planted in other projects' code and tests."""
