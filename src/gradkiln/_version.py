import time

VERSION = "0.1.0"
LOADED_AT = time.time()
