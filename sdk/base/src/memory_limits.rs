//! How much more memory the system lets this process take: by the machine and, on Linux, its cgroups and its resource limits.
#![cfg_attr(windows, allow(dead_code, reason = "Windows has no cgroups"))]

use std::path::{Path, PathBuf};

/// A count of bytes, and the name of the limit that leaves them.
type Room = (usize, &'static str);

const UNLIMITED: Room = (usize::MAX, "the system");

pub struct FreeMemory {
    /// RAM that the machine and the cgroups leave.
    resident: Room,
    /// Address space that the resource limits leave, which swap does not add to.
    mappable: Room,
    swap: usize,
}

/// The names that a version of cgroups has for a group's files, and for the entries of its `memory.stat`.
struct CgroupNames {
    limit: &'static str,
    usage: &'static str,
    page_cache: [&'static str; 2],
}

const CGROUP_V1: CgroupNames = CgroupNames {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    page_cache: ["total_active_file", "total_inactive_file"],
};
const CGROUP_V2: CgroupNames =
    CgroupNames { limit: "memory.max", usage: "memory.current", page_cache: ["active_file", "inactive_file"] };

type Cgroup = (PathBuf, &'static CgroupNames);

/// A file that is missing sets no limit, so it reads as empty.
fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// The first word after `name` on the line that starts with it, if that word is a number.
fn entry(listing: &str, name: &str) -> Option<usize> {
    let rest = listing.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix([' ', '\t']))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// The folders of the process's memory cgroups and of their ancestors, whose limits also bind it. The arguments are the
/// text of `/proc/self/cgroup` and of `/proc/self/mountinfo`.
fn find_cgroups(memberships: &str, mounts: &str) -> Vec<Cgroup> {
    let lists_memory = |names: &str| names.split(',').any(|name| name == "memory");
    let of_mount = |line: &str| {
        let (place, filesystem) = line.split_once(" - ")?;
        let [_, _, _, root, mount_point, ..] = place.split(' ').collect::<Vec<_>>()[..] else { return None };
        let is_v2 = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => true,
            ["cgroup", _, options] if lists_memory(options) => false,
            _ => return None,
        };
        let mut groups = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let (_, group) = groups.find(|(names, _)| if is_v2 { names.is_empty() } else { lists_memory(names) })?;
        let folders = Path::new(group).strip_prefix(root).ok()?.ancestors();
        let names = if is_v2 { &CGROUP_V2 } else { &CGROUP_V1 };
        Some(folders.map(|folder| (Path::new(mount_point).join(folder), names)).collect::<Vec<_>>())
    };
    mounts.lines().filter_map(of_mount).flatten().collect()
}

/// The page cache counts as free, since the kernel reclaims it before it kills. Reading weights fills it.
fn cgroup_room((folder, names): &Cgroup, read: impl Fn(PathBuf) -> String) -> Option<Room> {
    let number = |name| read(folder.join(name)).trim().parse::<usize>().ok();
    let (limit, statistics) = (number(names.limit)?, read(folder.join("memory.stat")));
    // Version 1 also tells of the limits of ancestors that a container cannot see.
    let limit = limit.min(entry(&statistics, "hierarchical_memory_limit").unwrap_or(limit));
    let page_cache: usize = names.page_cache.iter().filter_map(|name| entry(&statistics, name)).sum();
    Some((limit.saturating_sub(number(names.usage)?.saturating_sub(page_cache)), "the container's memory limit"))
}

impl FreeMemory {
    #[cfg(windows)]
    pub fn now() -> Self {
        use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
        let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
        // SAFETY: a place for the result, which states its size.
        let is_known = unsafe { GlobalMemoryStatusEx(&mut status) } != 0;
        let resident = if is_known { (status.ullAvailPhys as usize, "the machine's memory") } else { UNLIMITED };
        // `ullAvailPageFile` is all that can still be committed, in RAM too.
        Self {
            resident,
            mappable: UNLIMITED,
            swap: status.ullAvailPageFile.saturating_sub(status.ullAvailPhys) as usize,
        }
    }

    #[cfg(not(windows))]
    pub fn now() -> Self {
        use std::sync::LazyLock;
        static CGROUPS: LazyLock<Vec<Cgroup>> =
            LazyLock::new(|| find_cgroups(&read("/proc/self/cgroup"), &read("/proc/self/mountinfo")));
        let (machine, limits) = (read("/proc/meminfo"), read("/proc/self/limits"));
        let of_machine = entry(&machine, "MemAvailable:").map(|kibibytes| (kibibytes << 10, "the machine's memory"));
        let of_cgroups = CGROUPS.iter().filter_map(|cgroup| cgroup_room(cgroup, read));
        let of_rlimit = |(limit, usage, name)| {
            Some((entry(&limits, limit)?.saturating_sub(entry(&read("/proc/self/status"), usage)? << 10), name))
        };
        let rlimits = [
            ("Max address space", "VmSize:", "the limit on address space (RLIMIT_AS)"),
            ("Max data size", "VmData:", "the limit on data (RLIMIT_DATA)"),
        ];
        Self {
            resident: of_cgroups.chain(of_machine).min().unwrap_or(UNLIMITED),
            mappable: rlimits.into_iter().filter_map(of_rlimit).min().unwrap_or(UNLIMITED),
            swap: entry(&machine, "SwapFree:").unwrap_or(0) << 10,
        }
    }

    pub fn without_swap(&self) -> usize {
        self.resident.min(self.mappable).0
    }

    pub fn with_swap(&self) -> Room {
        (self.resident.0.saturating_add(self.swap), self.resident.1).min(self.mappable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(memberships: &str, mounts: &str, files: &[(&str, &str)]) -> Option<usize> {
        let read = |path: PathBuf| {
            files.iter().find(|(name, _)| path == Path::new(name)).map_or("", |(_, text)| text).to_owned()
        };
        find_cgroups(memberships, mounts).iter().filter_map(|cgroup| Some(cgroup_room(cgroup, read)?.0)).min()
    }

    #[test]
    fn the_tightest_cgroup_of_version_2_binds_and_its_page_cache_is_free() {
        let mounts = "25 1 8:1 / / rw - ext4 /dev/sda rw\n30 25 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n";
        let files = [
            ("/cg/pod/job/memory.max", "max\n"),
            ("/cg/pod/job/memory.current", "100\n"),
            ("/cg/pod/memory.max", "4000\n"),
            ("/cg/pod/memory.current", "3900\n"),
            ("/cg/pod/memory.stat", "anon 900\nfile 3000\ninactive_file 2000\nactive_file 1000\n"),
        ];
        assert_eq!(room("0::/pod/job\n", mounts, &files), Some(3100));
        assert_eq!(room("0::/other\n", mounts, &files), None);
    }

    #[test]
    fn a_container_of_version_1_is_mounted_at_its_own_group() {
        let mounts = "40 36 0:36 /docker/a /cg/memory ro - cgroup cgroup rw,memory\n\
                      41 36 0:37 /docker/a /cg/cpu ro - cgroup cgroup rw,cpu,cpuacct\n";
        let room_with = |statistics| {
            let files = [
                ("/cg/memory/memory.limit_in_bytes", "4000\n"),
                ("/cg/memory/memory.usage_in_bytes", "1500\n"),
                ("/cg/memory/memory.stat", statistics),
            ];
            room("5:cpu,cpuacct:/docker/b\n4:memory:/docker/a\n0::/\n", mounts, &files)
        };
        assert_eq!(room_with("inactive_file 7\ntotal_inactive_file 500\n"), Some(3000));
        assert_eq!(room_with("hierarchical_memory_limit 2000\n"), Some(500));
    }
}
