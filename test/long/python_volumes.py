"""E2B's Python SDK, unchanged, on volumes and secrets."""

import io

from e2b import Sandbox, Secret, Volume

volume = Volume.create("from-python")
volume.make_dir("/a/b", force=True, mode=0o755)
volume.write_file("/a/note", io.BytesIO(b"hello"), uid=1000, gid=1000)
assert [entry.path for entry in volume.list("/", depth=2)] == ["/a", "/a/b", "/a/note"]
assert volume.update_metadata("/a/note", mode=0o600).mode == 0o600
assert not volume.exists("/absent")

sandbox = Sandbox.create(volume_mounts={"/data": volume, "/frozen": "from-python:ro"})
sandbox.commands.run("echo ' world' >> /data/a/note")
assert Volume.connect(volume.volume_id).read_file("/a/note") == "hello world\n"
assert sandbox.files.read("/frozen/a/note") == "hello"
assert [mount["path"] for mount in sandbox.get_info().volume_mounts] == ["/data", "/frozen"]
assert Volume.destroy(volume.volume_id)
assert not Volume.destroy(volume.volume_id)

plain = Secret.create("Plain", "one", metadata={"for": "tests"})
assert Secret.fill(plain) == Secret.fill("plain")
hidden = Secret.create("hidden", "two", randomized_placeholder=True)
assert Secret.fill(hidden).startswith("${e2b.secrets.v2.")
assert Secret.fill(Secret.get_info("hidden")) == Secret.fill(hidden)
assert Secret.update(plain.secret_id, "three").version == 2
assert {secret.name for secret in Secret.list().next_items()} == {"plain", "hidden"}
assert Secret.destroy("plain")
assert not Secret.exists("plain")
