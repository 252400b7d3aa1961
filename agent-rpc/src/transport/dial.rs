//! Opening one AMQP connection.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::sync::Mutex;

use lapin::uri::{AMQPAuthority, AMQPQueryString, AMQPUri, AMQPUserInfo, SASLMechanism};
use lapin::{AsyncTcpStream, Connection, ConnectionProperties};

use super::{lock, tls};
use crate::settings::Broker;
use crate::{Error, LoginMethod, Settings};

/// A second handle on a connection's socket, which shuts it down when dropped. lapin's thread
/// would otherwise wait for ever to say goodbye to a blocked or silent broker.
pub(super) struct Socket(TcpStream);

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
    let runtime = lapin::runtime::default_runtime().map_err(Error::broker)?;
    let address = (broker.host.as_str(), broker.port);
    let mut stream = Err(io::Error::other("the name has no address"));
    for address in tokio::net::lookup_host(address).await.map_err(Error::broker)? {
        stream = AsyncTcpStream::connect(&runtime, address).await;
        if stream.is_ok() {
            break;
        }
    }
    let mut stream = stream.map_err(Error::broker)?;
    let AsyncTcpStream::Plain(plain) = &stream else {
        return Err(Error::broker("a new connection is already encrypted"));
    };
    let socket =
        Socket(plain.get_ref().as_fd().try_clone_to_owned().map_err(Error::broker)?.into());
    if let Some(connector) = tls::connector(&settings.rabbit).map_err(Error::broker)? {
        let secured = stream.into_rustls(&connector, &broker.host).await;
        stream = secured.map_err(|error| Error::Broker(format!("TLS: {error}")))?;
    }

    let stream = Mutex::new(Some(stream));
    let hand_over = async move |_, _| {
        lock(&stream).take().ok_or_else(|| io::Error::from(io::ErrorKind::ConnectionAborted).into())
    };
    let properties = ConnectionProperties::default()
        .with_connection_name(settings.connection_name.as_str().into());
    let connection = Connection::connector(uri(settings, broker), runtime, hand_over, properties);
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
