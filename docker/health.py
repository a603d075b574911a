"""Exits with 0 if the API server says that the named part of Airflow is healthy.

`airflow jobs check` would load all of Airflow for each look, which takes seconds.
"""

import json
import sys
from http.client import HTTPConnection

if __name__ == "__main__":
    (part,) = sys.argv[1:]
    server = HTTPConnection("api-server", 8080, timeout=10)
    try:
        server.request("GET", "/api/v2/monitor/health")
        status = json.load(server.getresponse())[part]["status"]
    except OSError as error:
        sys.exit(f"the API server doesn't answer: {error}")
    if status != "healthy":
        sys.exit(f"{part} is {status or 'not started'}")
