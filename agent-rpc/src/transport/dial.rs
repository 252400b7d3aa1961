//! Opening one AMQP connection.

use std::io;
use std::net::{self, Shutdown};
use std::os::fd::AsFd;
use std::sync::Mutex;

use lapin::uri::{AMQPAuthority, AMQPQueryString, AMQPUri, AMQPUserInfo, SASLMechanism};
use lapin::{AsyncTcpStream, Connection, ConnectionProperties};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_util::compat::TokioAsyncReadCompatExt;
use tokio_util::either::Either;

use super::{lock, runtime, tls};
use crate::settings::Broker;
use crate::{Error, LoginMethod, Settings};

/// A second handle on a connection's socket, which shuts it down when dropped. lapin's thread
/// would otherwise wait for ever to say goodbye to a blocked or silent broker.
pub(super) struct Socket(net::TcpStream);

impl Socket {
    pub(super) fn shut_down(&self) {
        // It fails only if the connection is already gone.
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.shut_down();
    }
}

pub(super) async fn dial(
    settings: &Settings,
    broker: &Broker,
) -> Result<(Connection, Socket), Error> {
    let plain = TcpStream::connect((broker.host.as_str(), broker.port)).await;
    let plain = plain.and_then(|it| it.set_nodelay(true).map(|()| it)).map_err(Error::broker)?;
    let socket = Socket(plain.as_fd().try_clone_to_owned().map_err(Error::broker)?.into());
    let stream = match tls::connector(&settings.rabbit).map_err(Error::broker)? {
        None => Either::Left(plain),
        Some(connector) => {
            let name = ServerName::try_from(broker.host.clone()).map_err(Error::broker)?;
            let secured = connector.connect(name, plain).await;
            Either::Right(Box::new(
                secured.map_err(|error| Error::Broker(format!("TLS: {error}")))?,
            ))
        }
    };

    let stream = Mutex::new(Some(AsyncTcpStream::Plain(stream.compat())));
    let hand_over = async move |_, _| {
        lock(&stream).take().ok_or_else(|| io::Error::from(io::ErrorKind::ConnectionAborted).into())
    };
    let properties = ConnectionProperties::default()
        .with_connection_name(settings.connection_name.as_str().into());
    let connection =
        Connection::connector(uri(settings, broker), runtime::current(), hand_over, properties);
    Ok((connection.await.map_err(Error::broker)?, socket))
}

fn uri(settings: &Settings, broker: &Broker) -> AMQPUri {
    let mechanism = match settings.rabbit.rabbit_login_method {
        LoginMethod::AmqPlain => SASLMechanism::AMQPlain,
        LoginMethod::Plain => SASLMechanism::Plain,
        LoginMethod::External => SASLMechanism::External,
    };
    let userinfo =
        AMQPUserInfo { username: broker.user.clone(), password: broker.password.clone() };
    AMQPUri {
        authority: AMQPAuthority { userinfo, host: broker.host.clone(), port: broker.port },
        vhost: settings.url.vhost.clone(),
        query: AMQPQueryString {
            heartbeat: Some(settings.rabbit.heartbeat_timeout_threshold),
            auth_mechanism: Some(mechanism),
            ..Default::default()
        },
        ..Default::default()
    }
}
