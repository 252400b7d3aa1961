//! oslo.messaging's options.

use crate::Secret;

crate::options! {
    /// How to reach the broker, and the shape of its queues.
    pub struct BrokerOptions {
        DEFAULT {
            /// The brokers, as `rabbit://user:password@host:port,.../vhost`.
            transport_url: Secret = "rabbit://" [secret],
        }
    }
}
