"""A deployment whose every process and connection a test can break, with a witness at its side."""

import contextlib
import fcntl
import os
import random
import shutil
import signal
import subprocess
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

from shotrelay import programs
from shotrelay.embedded.postgres import Postgres
from tests.chaos.command import Command
from tests.chaos.witness import Witness, litter
from tests.support import processes, pulses
from tests.support.wire import HOST, Wire
from tests.support.world import World, eventually, flip, shots, write

_ENGINES_HOST = "127.0.0.3"
SPOOLED = {"direct": False}


class Rig(contextlib.ExitStack):
    def __init__(self, root, servers, seed):
        super().__init__()
        self.root, self.servers = root, servers
        self.chance = random.Random(seed)
        self.world = World(root)
        self.links, self.ssh = {}, {}
        """By site: the wire that brings its data, and that of its SSH."""
        self.command = self.s3 = None
        self._buckets, self._settings = {}, {}
        self._disks = self.enter_context(contextlib.ExitStack())
        self.callback(self._end_processes)

    def lay_out(
        self, *stores, rate="16Mbps", ssh=(), own_postgres=False, every=0.5, sites=None, **link
    ):
        """A line from tokyo through the stores. Each is a name, or (name, store_format).

        `sites` has settings for all of them.
        """
        self._settings = sites or {}
        if own_postgres:
            url = Postgres(self.root / "state").url()
            self.world.settings["state_dir"] = str(self.root / "state")
        else:
            url = self.world.settings["catalog"] = self.servers.postgres.empty_database()
        (self.root / "s5cmd").symlink_to(programs.s5cmd())
        self._site(before := "tokyo", ssh, store=False, s5cmd_path=str(self.root / "s5cmd"))
        for store in stores or ["rec"]:
            name, kind = (store, "files") if isinstance(store, str) else store
            wire = self.links[name] = self._wire(_ENGINES_HOST)
            self._site(name, ssh, store_format=kind, bind=_ENGINES_HOST, port=wire.port)
            self.world.link(before, name, rate=rate, **link)
            before = name
        self.witness = self.enter_context(Witness(self.root, url).watching(every))

    def _site(self, name, ssh, **keys):
        agent = self.root / name / "agent"
        agent.parent.mkdir()
        agent.symlink_to(self.servers.agent)
        if name in ssh:
            sshd = self.servers.sshd
            wire = self.ssh[name] = self._wire("127.0.0.1", sshd.port)
            known = self.root / name / "known_hosts"
            known.write_text(f"[{HOST}]:{wire.port} {sshd.host_key}\n")
            keys |= sshd.site() | {"ssh": f"{sshd.user}@{HOST}:{wire.port}"}
            keys["known_hosts"] = str(known)
        self.world.site(name, agent_path=str(agent), address=HOST, **keys, **self._settings)

    def _wire(self, *target):
        return self.enter_context(contextlib.closing(Wire(*target)))

    def _s3_endpoint(self):
        port = int(self.servers.s3.endpoint.rpartition(":")[2])
        self.s3 = self.s3 or self._wire("127.0.0.1", port)
        return f"http://{HOST}:{self.s3.port}"

    def source(self, files, name="lhd", *, in_s3=False, **keys):
        if in_s3:
            server = self.servers.s3
            server.make_public_bucket(bucket := f"chaos-{uuid.uuid4().hex[:12]}")
            self._buckets[name] = bucket
            where = SimpleNamespace(bucket=bucket, endpoint=self._s3_endpoint())
            self.world.bucket(where, "tokyo", list(self.links), name=name, **keys)
        else:
            self.world.directory("tokyo", list(self.links), name=name, **keys)
        self.put(files, name)

    def store_in_s3(self, site="rec"):
        s3, bucket = self.servers.s3, f"chaos-{uuid.uuid4().hex[:12]}"
        s3.client.create_bucket(Bucket=bucket)
        keys = {"store": f"s3://{bucket}", "store_endpoint_url": self._s3_endpoint()}
        self.world.settings["sites"][site] |= keys | {"s5cmd_path": str(self.root / "s5cmd")}
        fetched = {}

        def fetch():
            for found in s3.client.list_objects_v2(Bucket=bucket).get("Contents", ()):
                if fetched.get(key := found["Key"]) != found["ETag"]:
                    body = s3.client.get_object(Bucket=bucket, Key=key)["Body"]
                    write(self.store(site), {key: body.read()})
                    fetched[key] = found["ETag"]

        self.witness.fetch = fetch

    def put(self, files, source="lhd"):
        for key, content in files.items():
            earlier = self.witness.versions[source][key]
            assert len(content) not in map(len, earlier)
            earlier.append(content)
            if bucket := self._buckets.get(source):
                self.servers.s3.client.put_object(Bucket=bucket, Key=key, Body=content)
            else:
                write(self.root / f"{source}-source", {key: content})

    def shot_source(self, **keys):
        self.source({}, "iter", layout="imas", live=True, marker=pulses.MARKER, **keys)

    def put_shot(self, number, size, names=("master", "equilibrium", "magnetics")):
        """A version of a synthetic pulse, with only these files. Its first file never changes."""
        folder, known = pulses.folder(number), self.witness.versions["iter"]
        versions = self.witness.shots["iter", folder]
        files = pulses.pulse(number, size, seed=self.chance.random(), names=names)
        if (first := next(iter(files))) in known:
            files[first] = known[first][-1]
        files[f"{folder}/{pulses.MARKER}"] = b"." * (1 + len(versions))
        for key in {f"{folder}/{name}" for name in (versions or [{}])[-1]} - files.keys():
            self.witness.withdrawn.add(("iter", key))
            (self.root / "iter-source" / key).unlink()
        versions.append({os.path.basename(key): len(content) for key, content in files.items()})
        self.put({k: content for k, content in files.items() if content not in known[k]}, "iter")

    def damage(self, site, key, source="lhd", *, remove=False):
        """In a store of files. A flip keeps the mtime, as decay would."""
        with self.witness.pause:
            self.witness.excused.add((site, key))
            path = self.store(site) / source / key
            times = path.stat()
            flip(path, self.chance.randrange(times.st_size))
            os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
            if remove:
                path.unlink()

    def assert_audits_clean(self):
        for site in self.links:
            found = self.run("audit", site, "--full", "--json").json
            assert (found["missing"], found["corrupt"], found["unknown"]) == ([], [], [])

    def files(self, count, size, first=100):
        """Synthetic ones, one a shot."""
        numbers = range(first, first + count)
        return shots(numbers, size, diagnostics=["FIR1"], seed=self.chance.random())

    def start(self, *args, held=True):
        self.command = Command(self.world.save(), args or ("sync",), held=held)
        self.callback(self.command.close)
        return self.command

    def run(self, *args, status=0):
        return self.start(*args, held=False).finish(status)

    def find(self, role, site=None):
        if role == "cli":
            return [processes.Process(self.command.process.pid, ())] * self.command.running
        return processes.in_role(self.root, role, site)

    def kill(self, role, site=None, number=signal.SIGKILL):
        """It must be there to be hit, and the catalog must be true right afterwards."""
        hit = eventually(lambda: [p for p in self.find(role, site) if p.signal(number)], 20, 0.02)
        if role == "cli" and number == signal.SIGKILL:
            self.command.finish(-number)
        self.witness.testify()
        return hit

    def volume(self, call):
        return self.world.spool(call.site) / call.volume

    def store(self, site="rec"):
        return self.root / site / "store"

    @contextlib.contextmanager
    def in_mid_publish(self, site="rec", source="lhd"):
        """Its data is written, and it waits for the lock under which it finishes."""
        self.command.until("before", "publish", site)
        own = self.store(site) / ".shotrelay"

        def written():
            return {*own.glob(".scratch-*/files/*"), *own.parent.glob(f"{source}/*/*.erofs")}

        with (own / f"publish-{source}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            earlier = written()
            call = self.command.until("sent", "publish", site)
            eventually(lambda: written() - earlier)
            yield call

    def mount(self, path, *how):
        path.mkdir(exist_ok=True)
        subprocess.run(["mount", *map(str, how), path], check=True)
        self._disks.callback(self.unmount, path)

    def unmount(self, path):
        if f" {path} " in Path("/proc/mounts").read_text():
            subprocess.run(["umount", "--lazy", path], check=True)

    def needed(self):
        """The bytes of every version, which each link must carry once."""
        keys = (
            versions for source in self.witness.versions.values() for versions in source.values()
        )
        return sum(len(content) for versions in keys for content in versions)

    def settle(self, twice=0):
        """One more run must mend all. No link may have carried over `twice` bytes in vain."""
        if self.command and self.command.running:
            self.command.finish(status=None)
        self.run("sync")
        self.witness.excused.clear()
        self.assert_whole()
        for site, wire in self.links.items():
            # TLS, each file's padding to a block, and each volume's manifest and directories.
            files = sum(map(len, self.witness.versions.values()))
            volumes = len(list(self.store(site).glob(".shotrelay/receipts/*/*")))
            most = 1.03 * self.needed() + 5000 * files + 60_000 * volumes + twice
            assert wire.forth <= most, f"{wire.forth} B went to {site}, for {self.needed()} B"
        self.assert_tidy()

    def assert_whole(self):
        self.witness.testify()
        claims = {
            (site, source, key.decode(), size) for site, source, key, size, *_ in self.claims()
        }
        for site in self.links:
            for source, keys in self.witness.versions.items():
                newest = {key: versions[-1] for key, versions in keys.items()}
                shown = self.witness.shown(site, source)
                for key in (key for its, key in self.witness.withdrawn if its == source):
                    del newest[key]
                    if self.world.settings["sites"][site]["store_format"] == "volumes":
                        shown.pop(key, None)
                wrong = [key for key in newest | shown if newest.get(key) != shown.get(key)]
                assert not wrong, f"{site} differs from the source in {wrong}"
                assert {(site, source, key, len(c)) for key, c in newest.items()} <= claims

    def claims(self):
        """From a catalog that answers, since an embedded one has stopped by now."""
        with contextlib.ExitStack() as stack:
            if "catalog" not in self.world.settings:
                stack.enter_context(Postgres(self.root / "state"))
            with self.witness.pause:
                self.witness.hang_up()
                self.witness.testify()
                return self.witness.look()

    def assert_tidy(self, seconds=40):
        """An engine that nobody told to stop leaves after 20 s, and a lone agent after 30 s."""
        deadline = time.monotonic() + seconds
        while (left := processes.under(self.root)) and time.monotonic() < deadline:
            time.sleep(0.3)
        assert not left, f"processes are left: {left}"
        assert not litter(self.root), f"files are left: {litter(self.root)}"

    def _end_processes(self):
        for process in processes.under(self.root):
            # SIGQUIT lets PostgreSQL free its shared memory.
            is_postgres = "postgres" in os.path.basename(process.argv[0])
            process.signal(signal.SIGQUIT if is_postgres else signal.SIGKILL)


@contextlib.contextmanager
def built(root, servers, seed):
    """Its directory stays only after a failure, with each command's output in logs/."""
    root.mkdir()
    with Rig(root, servers, seed) as rig:
        yield rig
    shutil.rmtree(root, ignore_errors=True)
