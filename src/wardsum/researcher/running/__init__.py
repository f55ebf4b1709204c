"""Running an approved study, round by round."""
