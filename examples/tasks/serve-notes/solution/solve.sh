#!/bin/bash
nohup python3 -m http.server 8000 --directory /srv > /tmp/server.log 2>&1 &
until curl --silent --fail --output /dev/null http://127.0.0.1:8000/today.txt; do sleep 0.5; done
