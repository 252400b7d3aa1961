//! Named network namespaces, as `ip netns` keeps them.

use std::fmt;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use neutron_types::NetworkId;
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::statfs::{NSFS_MAGIC, fstatfs};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tracing::Span;

use crate::{Error, files};

const DIRECTORY: &str = "/run/netns";

/// Runs `work` on a new thread, so it may block, or change the thread's namespace and capabilities.
pub(crate) async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (sender, result) = oneshot::channel();
    let (runtime, span) = (Handle::current(), Span::current());
    let run = move || {
        let _context = (runtime.enter(), span.enter());
        let _ = sender.send(work());
    };
    let failed = |cause| Error::kernel("run", "a thread", cause);
    std::thread::Builder::new().name("dhcp-driver".into()).spawn(run).map_err(failed)?;
    result.await.map_err(|panicked| failed(io::Error::other(panicked)))?
}

/// Tells a namespace from every other that exists, whatever their names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct NamespaceId(u64);

impl NamespaceId {
    pub(crate) fn of(path: impl AsRef<Path>) -> io::Result<Self> {
        fs::metadata(path).map(|status| Self(status.ino()))
    }
}

/// A network's namespace. It is held open only while it is being worked on.
#[derive(Debug, Clone)]
pub struct Namespace {
    network: NetworkId,
    id: NamespaceId,
    file: Arc<File>,
}

fn path(network: NetworkId) -> PathBuf {
    format!("{DIRECTORY}/qdhcp-{network}").into()
}

impl Namespace {
    /// A name with nothing mounted on it, as an interrupted `ip netns add` leaves, is no namespace.
    pub(crate) fn open(network: NetworkId) -> Result<Option<Self>, Error> {
        let path = path(network);
        let open = || -> io::Result<_> {
            let file = File::open(&path)?;
            let mounted = fstatfs(&file)?.filesystem_type() == NSFS_MAGIC;
            let id = NamespaceId(file.metadata()?.ino());
            Ok(mounted.then(|| Self { network, id, file: Arc::new(file) }))
        };
        match open() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map_err(|cause| Error::file("open", &path, cause)),
        }
    }

    pub(crate) fn require(network: NetworkId) -> Result<Self, Error> {
        Self::open(network)?.ok_or_else(|| Error::file("open", &path(network), Errno::ENOENT))
    }

    pub(crate) async fn create(network: NetworkId) -> Result<Self, Error> {
        on_own_thread(move || {
            let path = path(network);
            files::make_directory(Path::new(DIRECTORY))?;
            files::remove(&path)?;
            let create = || -> io::Result<()> {
                share_directory()?;
                File::create_new(&path)?;
                unshare(CloneFlags::CLONE_NEWNET)?;
                Ok(bind(Path::new("/proc/thread-self/ns/net"), &path, MsFlags::empty())?)
            };
            create().map_err(|cause| Error::kernel("create the namespace", path.display(), cause))
        })
        .await?;
        Self::require(network)
    }

    pub(crate) fn delete(network: NetworkId) -> Result<(), Error> {
        let path = path(network);
        match umount2(&path, MntFlags::MNT_DETACH) {
            Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => files::remove(&path),
            Err(cause) => Err(Error::kernel("delete the namespace", path.display(), cause)),
        }
    }

    pub(crate) fn id(&self) -> NamespaceId {
        self.id
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    pub(crate) async fn has_no_sockets(&self) -> Result<bool, Error> {
        let counts =
            self.enter(|| files::read(Path::new("/proc/thread-self/net/sockstat"))).await?;
        Ok(counts.is_some_and(|text| text.starts_with("sockets: used 0\n")))
    }

    /// Runs `work` on a new thread inside the namespace. It may block, and the sockets and
    /// processes that it creates belong to the namespace.
    pub async fn enter<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let namespace = self.clone();
        on_own_thread(move || {
            setns(&*namespace.file, CloneFlags::CLONE_NEWNET)
                .map_err(|cause| Error::kernel("enter the namespace", &namespace, cause))?;
            work()
        })
        .await
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "qdhcp-{}", self.network)
    }
}

fn bind(source: &Path, target: &Path, flags: MsFlags) -> nix::Result<()> {
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND | flags, None::<&str>)
}

/// Makes the directory a shared mount, so that other mount namespaces see its names come and go.
fn share_directory() -> nix::Result<()> {
    // Mounts below a shared one are born shared, so only the first call need go through them all.
    static DEPTH: Mutex<MsFlags> = Mutex::new(MsFlags::MS_REC);
    let mut depth = DEPTH.lock().unwrap_or_else(PoisonError::into_inner);
    let none = None::<&str>;
    let share = |depth| mount(none, DIRECTORY, none, MsFlags::MS_SHARED | depth, none);
    match share(*depth) {
        Err(Errno::EINVAL) => {
            bind(Path::new(DIRECTORY), Path::new(DIRECTORY), MsFlags::MS_REC)?;
            share(MsFlags::MS_REC)?;
        }
        other => other?,
    }
    *depth = MsFlags::empty();
    Ok(())
}
