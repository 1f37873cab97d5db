"""What a user did before: reading events, finding a row's history, and scoring with it."""
