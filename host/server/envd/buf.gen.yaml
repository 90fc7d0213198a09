version: v2
inputs:
  - directory: host/server/envd/proto
plugins:
  - local: protoc-gen-es
    out: host/server/envd/gen
    opt: [target=ts, import_extension=js]
