"""What the owner's console and the researcher's dashboard share. It knows neither role."""
