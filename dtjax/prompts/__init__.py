"""Tasks, attacks and the one builder that turns them into token ids."""
