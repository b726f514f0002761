//! The cores that this process may use, and which of them share a socket, a NUMA node or a cache.

use std::path::Path;

use rmpi_control::{system, text};

use crate::protocol::{Domain, NodeSize};

/// A core and its domains. The fields are in the order of their nesting, so that sorting brings neighbours together.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Core {
    socket: usize,
    numa: usize,
    cache: usize,
    /// Its hardware threads.
    pub cpus: Vec<usize>,
}

impl Core {
    /// Equal for the cores of one domain.
    pub fn domain(&self, domain: Domain) -> usize {
        match domain {
            Domain::Socket => self.socket,
            Domain::Numa => self.numa,
            Domain::L3 => self.cache,
        }
    }

    /// Each of its hardware threads as a core of its own.
    pub fn threads(&self) -> impl Iterator<Item = Self> {
        self.cpus.iter().map(|&cpu| Self {
            cpus: vec![cpu],
            ..*self
        })
    }
}

pub struct Machine {
    pub cores: Vec<Core>,
    /// See [`usable_cpus`].
    pub usable_cpus: usize,
}

/// The CPUs of this process's mask, or those of its cgroup's quota if that is less.
pub fn usable_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl Machine {
    pub fn read() -> Self {
        Self {
            cores: cores_of(Path::new("/sys/devices/system/cpu"), system::allowed_cpus()),
            usable_cpus: usable_cpus(),
        }
    }

    /// Whether a cgroup's quota allows fewer CPUs than the mask has.
    pub fn has_quota(&self) -> bool {
        self.usable_cpus < self.cores.iter().map(|core| core.cpus.len()).sum()
    }

    pub fn size(&self) -> NodeSize {
        NodeSize {
            sockets: text::distinct(self.cores.iter().map(|core| core.socket)).count(),
            numa_nodes: text::distinct(self.cores.iter().map(|core| core.numa)).count(),
            cores: self.cores.len().min(self.usable_cpus),
            cpus: self.usable_cpus,
        }
    }
}

/// Groups `cpus` into cores, as the kernel describes them in the folder `sysfs`.
pub fn cores_of(sysfs: &Path, cpus: Vec<usize>) -> Vec<Core> {
    let locate = |cpu: usize| {
        let folder = sysfs.join(format!("cpu{cpu}"));
        // A socket, a cache or a core is known by its lowest CPU.
        let first_in_list = |file: &str| {
            let list = std::fs::read_to_string(folder.join(file)).ok()?;
            list.split(|c: char| !c.is_ascii_digit())
                .next()?
                .parse()
                .ok()
        };
        let mut entries = folder.read_dir().into_iter().flatten().flatten();
        let numa = entries.find_map(|entry| {
            entry
                .file_name()
                .to_str()?
                .strip_prefix("node")?
                .parse()
                .ok()
        });
        let socket = first_in_list("topology/core_siblings_list").unwrap_or(0);
        let cache = first_in_list("cache/index3/shared_cpu_list").unwrap_or(socket);
        let core = first_in_list("topology/thread_siblings_list").unwrap_or(cpu);
        ((socket, numa.unwrap_or(0), cache, core), cpu)
    };
    let by_core = text::group(cpus.into_iter().map(locate)).into_iter();
    let mut cores: Vec<Core> = by_core
        .map(|((socket, numa, cache, _), cpus)| Core {
            socket,
            numa,
            cache,
            cpus,
        })
        .collect();
    cores.sort();
    cores
}
