"""One HTTP request, described on stdin; prints its status and text."""

import http.client
import json
import ssl
import sys
import urllib.error
import urllib.request

url, body, headers, timeout, ca = json.load(sys.stdin)
data = None if body is None else json.dumps(body).encode()
request = urllib.request.Request(url, data, {"Content-Type": "application/json", **headers})
context = ssl.create_default_context(cafile=ca) if ca else None
try:
    try:
        response = urllib.request.urlopen(request, timeout=timeout, context=context)
    except urllib.error.HTTPError as refusal:
        response = refusal
    print(json.dumps([response.status, response.read().decode()]))
except (OSError, http.client.HTTPException) as problem:
    print(json.dumps([0, str(problem)]))
