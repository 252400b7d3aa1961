/* The kernel maps a program 64 KiB at a time, around each page that it runs. Code that is never run
   therefore takes memory if it lies between code that is. Each section here gathers, by the names of
   its functions, something that many hosts never use. A pattern that matches nothing does no harm. */
SECTIONS {
    /* A destructor is named after every type in its own, so it would land in the wrong place. */
    .text.drop : { *(.text.*drop_in_place*) }
    /* Every host runs these, though their names would put them below. Identical functions are merged,
       so those of the first two lines stand for many others. */
    .text.start : {
        *(.text.*4fips17h* .text.*13wants_packets* .text.*$RF$T$u20$as$u20$core..fmt..Debug*)
        *(.text*._R*7raw_vec* .text._R*copy_from_slice_impl* .text._R*4core3fmtRe*)
        *(.text.*features*5start17h* .text.*augment_subcommands* .text.*tools*metrics*Instruments*)
        /* These look for the rules that an earlier firewall driver has left. */
        *(.text.*hybrid*is_required* .text.*Hybrid8has_work* .text.*Hybrid4look* .text.*hybrid6kernel*)
        *(.text.*uses_iptables* .text.*write_iptables* .text.*iptables5saved* .text.*iptables9has_rules*)
        *(.text.*iptables7Filters* .text.*iptables4Plan* .text.*Netfilter4read* .text.*Netfilter5sweep*)
        *(.text.*Netfilter7filters*)
    }
    .text.netlink : { *(.text.*packet_route..route* .text.*packet_route..tc* .text.*packet_route..stats*) }
    .text.qos : { *(.text.*features3qos* .text.*features..qos*) }
    .text.tls : { *(.text.*rustls* .text.*webpki* .text._ZN4ring* .text.*$ring..*) *libring*(.text*) }
    .text.dhcp : { *(.text.*dhcproto* .text.*features*4dhcp* .text.*features..dhcp*) }
    .text.dns : { *(.text.*hickory* .text.*smoltcp* .text.*dns_forwarder* .text.*responder* .text.*4idna*) }
    .text.log : { *(.text.*features3log* .text.*features..log*) }
    .text.metadata : { *(.text.*metadata_path*) }
    .text.local_ip : { *(.text.*features*local_ip*) }
    .text.sriov : { *(.text.*features*fdb* .text.*smartnic*) }
    .text.dvr : { *(.text.*dvr*) }
    .text.hybrid : { *(.text.*hybrid* .text.*iptables*) }
    .text.explain : { *(.text.*explain* .text.*judge* .text.*plugin*routers* .text.*control*trace*) }
    .text.scrape : { *(.text.*prometheus_client8encoding* .text.*flt2dec*) }
    .text.subcommands : {
        *(.text.*ovs_agent*tools* .text.*inspect* .text.*drops*listing* .text.*differences*)
        *(.text.*admin*bundle* .text.*3tar* .text.*$tar..* .text.*flate2* .text.*11miniz_oxide*)
        *(.text.*admin6client* .text.*plugin6lookup* .text.*Watcher6answer* .text.*Operator6status*)
        *(.text.*clap_builder*output* .text.*clap_builder*error* .text.*strsim*)
    }
    .text.diagnostics : {
        *(.text.*fmt..Debug*3fmt17h* .text.*flow*text* .text.*backtrace_rs* .text.*rustc_demangle*)
        *(.text.*gimli4read* .text.*addr2line[0-9]* .text.*jiff..error*Display* .text.*3fmt8builders*)
    }
} INSERT AFTER .text;
