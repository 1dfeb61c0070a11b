"""Users' strategies: reading each notation, matching names, and printing layouts back."""
