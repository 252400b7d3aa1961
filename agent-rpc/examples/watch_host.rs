//! Follows one host's ports, as a layer 2 agent would, and prints each change. It only reads.
//!
//! ```text
//! cargo run --example watch_host -- rabbit://user:password@127.0.0.1/ compute-1
//! ```

use agent_rpc::notify::{self, Interest, Notification};
use agent_rpc::{Event, PluginClient, ResourceCache, Settings, Transport};
use tokio::task::JoinSet;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, url, host] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: watch_host TRANSPORT_URL HOST".into());
    };
    let transport = Transport::connect(Settings::new(url.parse()?))?;
    let plugin = PluginClient::new(&transport, host, "watch_host");
    let mut cache = ResourceCache::new(host);
    let interest =
        Interest::new(host).resources(plugin.discover_versions().await?, cache.resource_types());
    let mut events = notify::subscribe(&transport, interest);
    let mut pulls = JoinSet::new();

    loop {
        tokio::select! {
            event = events.next() => match event.ok_or("the transport is closed")? {
                Event::Established => {
                    cache.invalidate();
                    for port in plugin.ports_on_host().await?.items {
                        cache.watch_port(port.id);
                    }
                }
                Event::Interrupted(error) => eprintln!("interrupted: {error}"),
                Event::Message(Notification::Pushes(pushes)) => {
                    pushes.into_iter().for_each(|push| cache.apply_push(push));
                }
                Event::Message(_) => {}
            },
            Some(finished) = pulls.join_next() => {
                let (outcome, request) = finished?;
                cache.apply_pull(request, outcome);
            }
        }
        for request in cache.next_pulls() {
            let plugin = plugin.clone();
            pulls.spawn(async move { (plugin.pull(&request).await, request) });
        }
        for id in cache.take_changes().ports {
            match cache.port(id).found() {
                Some(port) if cache.is_complete(id) => {
                    println!("{id}: {} {:?} on {:?}", port.mac, port.status, cache.segment(id));
                }
                Some(_) => {}
                None => println!("{id}: gone"),
            }
        }
    }
}
