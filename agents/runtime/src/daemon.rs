//! A daemon's life: start-up, signals and the service manager.

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::{debug, error, info, warn};

use crate::display::{Causes, OneLine};
use crate::logging::{LogOptions, Logger};
use crate::{Args, Config, ConfigError, Options, Program};

type AnyError = Box<dyn Error + Send + Sync>;

/// A running daemon's link to whatever started it.
#[derive(Debug, Clone, Default)]
pub struct Daemon {
    shutdown: Shutdown,
}

impl Daemon {
    /// Cancelled by SIGTERM or SIGINT. A second such signal ends the daemon without waiting.
    pub fn shutdown(&self) -> &Shutdown {
        &self.shutdown
    }

    /// Tells systemd that start-up is complete.
    pub fn ready(&self) {
        notify(NotifyState::Ready);
    }

    /// Sets the line that `systemctl status` shows.
    pub fn status(&self, status: &str) {
        notify(NotifyState::Status(&OneLine(status).to_string()));
    }

    /// systemd's watchdog. Feed it from the main loop, so that a stuck loop is noticed.
    pub fn watchdog(&self) -> Watchdog {
        Watchdog(
            sd_notify::watchdog_enabled()
                .map(|limit| tokio::time::interval((limit / 3).max(Duration::from_millis(1)))),
        )
    }
}

/// The request to stop. Clones share it, and cancelling one stops the daemon as a signal does.
pub type Shutdown = CancellationToken;

/// Feeds systemd's watchdog.
#[derive(Debug)]
pub struct Watchdog(Option<tokio::time::Interval>);

impl Watchdog {
    /// Waits until the watchdog is due and feeds it, or waits for ever if there is none.
    /// It is cancel safe, so it can be a branch of a main loop's `select!`.
    pub async fn feed(&mut self) {
        match &mut self.0 {
            Some(interval) => interval.tick().await,
            None => std::future::pending().await,
        };
        notify(NotifyState::Watchdog);
    }
}

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        debug!("cannot notify the service manager: {error}");
    }
}

/// Runs a daemon: reads its settings, starts logging, and drives `main` on a single-threaded
/// runtime until it returns.
///
/// A failure is reported in one line, and gives a failing exit code. SIGHUP rereads the
/// files and applies their logging options.
pub fn run<Settings, E: Into<AnyError>>(
    program: &Program,
    args: &Args,
    settings: impl FnOnce(&Config) -> Result<Settings, ConfigError>,
    main: impl AsyncFnOnce(Settings, Daemon) -> Result<(), E>,
) -> ExitCode {
    crate::heap::configure();
    let started = Config::load_settings(program, args, settings).and_then(|(config, settings)| {
        let logger = Logger::install(&config)?;
        info!("{} {} is starting", program.name, env!("CARGO_PKG_VERSION"));
        config.warnings().iter().for_each(|warning| warn!("{warning}"));
        Ok((settings, logger, config.in_force()))
    });
    let (settings, logger, in_force) = match started {
        Ok(started) => started,
        Err(error) => {
            eprintln!("{}: {error}", program.name);
            return ExitCode::FAILURE;
        }
    };

    // Opening files can block too.
    let reload = || {
        let (program, args, logger) = (*program, args.clone(), logger.clone());
        let in_force = in_force.clone();
        let apply = move |config: Config| {
            logger.reload(&config).map(|()| in_force.update(&config, LogOptions::DECLARED))
        };
        tokio::task::spawn_blocking(move || match Config::load(&program, &args).and_then(apply) {
            Ok(()) => info!("reloaded the logging options; other options need a restart"),
            Err(error) => error!("keeping the old logging options: {error}"),
        });
    };
    let outcome = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = outcome.map_err(AnyError::from).and_then(|runtime| {
        let daemon = Daemon::default();
        // It is large, and every future that took it by value would keep room for a copy.
        let main = Box::pin(async { main(settings, daemon.clone()).await.map_err(Into::into) });
        let outcome = runtime.block_on(supervise(main, &daemon, reload));
        // A blocked helper thread, such as a name lookup, must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    let code = match outcome {
        Ok(()) => {
            info!("{} has stopped", program.name);
            ExitCode::SUCCESS
        }
        Err(error) => {
            let causes = Causes(&*error).to_string();
            error!("{causes}");
            logger.tell_console(format!("{}: {}", program.name, OneLine(&causes)));
            ExitCode::FAILURE
        }
    };
    logger.flush();
    code
}

/// Drives `main`, and handles signals meanwhile.
async fn supervise(
    mut main: impl Future<Output = Result<(), AnyError>> + Unpin,
    daemon: &Daemon,
    reload: impl Fn(),
) -> Result<(), AnyError> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;
    tokio::spawn(crate::heap::keep_trim());
    loop {
        let name = tokio::select! {
            outcome = &mut main => return outcome,
            _ = hangup.recv() => {
                reload();
                continue;
            }
            _ = terminate.recv() => "SIGTERM",
            _ = interrupt.recv() => "SIGINT",
        };
        if daemon.shutdown.is_cancelled() {
            warn!("got {name} while stopping; stopping at once");
            return Ok(());
        }
        info!("got {name}; stopping");
        notify(NotifyState::Stopping);
        daemon.shutdown.cancel();
    }
}
