"""How the reference teachers were made."""
