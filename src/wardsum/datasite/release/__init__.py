"""The only ways out for anything that depends on a patient."""
