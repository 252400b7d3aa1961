//! Prints the IPv6 link-local address of each MAC address given.

use neutron_types::{MacAddr, ParseError};

fn main() -> Result<(), ParseError> {
    for text in std::env::args().skip(1) {
        let mac: MacAddr = text.parse()?;
        println!("{mac} {}", mac.link_local());
    }
    Ok(())
}
