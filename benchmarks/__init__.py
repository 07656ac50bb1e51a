"""The measurements behind the manual. `README.md` lists them."""
