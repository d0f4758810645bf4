"""What the controller knows, as the API's answers. Nothing here changes it or holds it up."""
