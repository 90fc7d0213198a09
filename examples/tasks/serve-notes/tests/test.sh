#!/bin/bash
# A new file, so that only a server that is running now can have it.
echo $RANDOM$RANDOM > /srv/new.txt
served() { [ "$(curl --silent --max-time 30 "http://127.0.0.1:8000/$1")" = "$(cat "/srv/$1")" ] && echo 1 || echo 0; }
old=$(served today.txt) new=$(served new.txt)
echo "{\"reward\": $((old * new)), \"old_file\": $old, \"new_file\": $new}" > /logs/verifier/reward.json
