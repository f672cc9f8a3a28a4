"""The intermediate representation: jobs over named dims, inside loops."""
