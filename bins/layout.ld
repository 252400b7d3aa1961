/* The kernel maps a program 64 KiB at a time, around each page that it runs. Code that is never run
   therefore takes memory if it lies between code that is. Each section here gathers, by the names of
   its functions, something that many hosts never use. A pattern that matches nothing does no harm. */
SECTIONS {
    /* A destructor is named after every type in its own, so it would land in the wrong place. */
    .text.drop : { *(.text.*drop_in_place*) }
    .text.tls : { *(.text.*rustls* .text.*webpki* .text._ZN4ring* .text.*$ring..*) *libring*(.text*) }
    .text.dhcp : { *(.text.*dhcproto* .text.*features*4dhcp* .text.*features..dhcp*) }
    .text.dns : { *(.text.*hickory* .text.*smoltcp* .text.*dns_forwarder* .text.*responder*) }
    .text.log : { *(.text.*features3log* .text.*features..log*) }
    .text.metadata : { *(.text.*metadata_path*) }
    .text.local_ip : { *(.text.*features*local_ip*) }
    .text.sriov : { *(.text.*features*fdb* .text.*smartnic*) }
    .text.dvr : { *(.text.*dvr*) }
    .text.hybrid : { *(.text.*hybrid* .text.*iptables*) }
    .text.explain : { *(.text.*explain* .text.*judge* .text.*plugin*routers* .text.*control*trace*) }
    .text.subcommands : {
        *(.text.*ovs_agent*tools* .text.*inspect* .text.*drops*listing* .text.*differences*)
        *(.text.*admin*bundle* .text.*3tar* .text.*$tar..* .text.*flate2* .text._ZN11miniz_oxide*)
        *(.text.*clap_builder*output* .text.*clap_builder*error* .text.*strsim*)
    }
    .text.diagnostics : {
        *(.text.*fmt..Debug*3fmt17h* .text.*flow*text* .text.*backtrace_rs* .text.*rustc_demangle*)
        *(.text.*gimli4read* .text.*addr2line[0-9]*)
    }
} INSERT AFTER .text;
