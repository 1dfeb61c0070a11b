"""The HTTP interface, one router a file. `api.app` lists them."""
