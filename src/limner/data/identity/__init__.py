"""Identity resolution (统一标识): linking accounts, contact details and devices into users."""
