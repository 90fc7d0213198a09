"""Each method of verifiers' E2B runtime. The argument is an address that answers on port 8080."""

import asyncio
import sys

from verifiers.v1.runtimes import provision_runtime
from verifiers.v1.runtimes.e2b import E2BConfig

EVERY_BYTE = bytes(range(256))


async def main(address):
    config = E2BConfig(cpu=1, memory=0.5, allow=[])
    async with provision_runtime(config, env={"A": "é"}) as runtime:
        seen = await runtime.run(["sh", "-c", 'echo "$(id -un) $PWD $A $B"; echo no >&2; exit 3'], {"B": "b c"})
        assert (seen.exit_code, seen.stdout, seen.stderr) == (3, "root /app é b c\n", "no\n"), seen
        seen = await runtime.run_program(["sh", "-c", "echo yes; exit 4"], {})
        assert (seen.exit_code, seen.stdout) == (4, "yes\n"), seen

        await runtime.write("deep/file", EVERY_BYTE)
        assert await runtime.read("/app/deep/file") == EVERY_BYTE
        assert await runtime.read("deep/file", max_bytes=256) == EVERY_BYTE

        process = await runtime.open_process(["cat"], {})
        await process.write(EVERY_BYTE)
        heard = b""
        while len(heard) < len(EVERY_BYTE):
            heard += await anext(process.stdout)
        assert heard == EVERY_BYTE
        await process.terminate()
        assert await process.wait() != 0

        await runtime.run_background(["sh", "-c", "echo up; sleep 900"], {}, "/tmp/log")
        await runtime.run(["sh", "-c", "until grep -q up /tmp/log; do sleep 1; done"], {})
        assert await runtime.alive()

        probe = ["timeout", "10", "bash", "-c", f": < /dev/tcp/{address}/8080"]
        for routes, is_open in [([], False), ([f"http://{address}:8080/v1"], True), ([], False), (None, True)]:
            await runtime.prepare_execution(routes)
            assert ((await runtime.run(probe, {})).exit_code == 0) == is_open, routes


asyncio.run(main(sys.argv[1]))
