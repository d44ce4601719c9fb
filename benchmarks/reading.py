"""Times the reading of a large MIOpen log, and reports how much memory it takes.

Run `python benchmarks/reading.py [MEGABYTES]`. The log is written to the temporary folder, and deleted.
"""

import itertools
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator

from solvent.miopen.logs import workload

_CONV = "convfp16 -n {} -c {} -H 56 -W 56 -k {} -y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1 -m conv -g 1 -F {} -t 1"
_OTHER = "MIOpen(HIP): Info2 [GetInvoker] Returning an invoker for problem {} and solver ConvAsmImplicitGemm"


def _lines() -> Iterator[str]:
    """Eight ranks log 1,500 problems. No two lines are equal, half are other text, and one in a thousand is broken."""
    generator, channels = random.Random(0), range(32, 352, 32)
    commands = [_CONV.format(*each) for each in itertools.product((8, 16, 32, 64, 128), channels, channels, (1, 2, 4))]
    for number in itertools.count():
        command = generator.choice(commands)[: None if number % 1000 else 40]
        logged = f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {command}"
        yield f"{number / 1000:.3f} [rank{number % 8}]: {_OTHER.format(number) if number % 2 else logged}\n"


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    megabytes, lines = int(sys.argv[1]) if sys.argv[1:] else 1000, _lines()
    with tempfile.NamedTemporaryFile("w", suffix=".log") as log:
        while log.tell() < megabytes * 10**6:
            log.writelines(itertools.islice(lines, 1000))
        log.flush()
        warnings: list[workload.InputWarning] = []
        before, start, cpu_seconds = _peak_mib(), time.perf_counter(), time.process_time()
        items = workload.read([log.name], warnings.append)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_seconds
    calls = sum(item.count for item in items)
    print(f"{megabytes:,} MB: {len(items):,} problems, {calls:,} calls, {len(warnings)} warnings")
    print(f"{seconds:.1f} s ({cpu_seconds:.1f} s of CPU time), {megabytes / seconds:.0f} MB/s")
    print(f"peak memory {_peak_mib():.0f} MiB, of which {before:.0f} MiB before reading")


if __name__ == "__main__":
    main()
