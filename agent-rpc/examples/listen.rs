//! Prints a line for each of Neutron's notifications: what happened, to what, and who asked.
//!
//! ```text
//! cargo run --example listen -- rabbit://user:password@127.0.0.1/ my-pool
//! ```
//!
//! The server needs `[oslo_messaging_notifications] driver = messagingv2`. The pool is a queue of
//! that name, which goes on collecting notifications after this program ends. Delete the queue
//! when you no longer need it.

use agent_rpc::notifications::{Listener, Notification};
use agent_rpc::{Error, Event, Settings, Transport};
use serde_json::Value;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, url, pool] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: listen TRANSPORT_URL POOL".into());
    };
    let transport = Transport::connect(Settings::new(url.parse()?))?;
    transport.connected().await?;
    let mut events = Listener::new(["notifications"]).pool(pool).subscribe(&transport)?;

    while let Some(event) = events.next().await {
        match event {
            Event::Established => eprintln!("listening as {pool}"),
            Event::Interrupted(error) => eprintln!("interrupted: {error}"),
            Event::Message(notification) => {
                match describe(&notification) {
                    Ok(line) => println!("{line}"),
                    Err(error) => eprintln!("skipped {notification:?}: {error}"),
                }
                if let Err(error) = notification.ack().await {
                    eprintln!("the last notification will come again: {error}");
                }
            }
        }
    }
    Ok(())
}

fn describe(notification: &Notification) -> Result<String, Error> {
    // The payload of `port.create.end` is `{"port": {"id": ..., "name": ...}}`.
    let kind = notification.event_type().split('.').next().unwrap_or_default();
    let payload: Value = notification.payload()?;
    let context = notification.context()?;
    Ok(format!(
        "{} {} id={} name={} project={} request={}",
        notification.priority(),
        notification.event_type(),
        payload[kind]["id"],
        payload[kind]["name"],
        context.project_id().unwrap_or("-"),
        context.request_id().unwrap_or("-"),
    ))
}
