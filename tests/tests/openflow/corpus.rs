//! Flows as people and Neutron's Python agent write them, in every spelling that is read.

/// Flows that mean the same to the switch under OpenFlow 1.0 with extensions, 1.3 and 1.4.
const PORTABLE: &str = "
actions=drop
cookie=0xfedcba9876543210,idle_timeout=600,hard_timeout=900,in_port=LOCAL actions=NORMAL
in_port=65279 action=output:1,2,IN_PORT,LOCAL,FLOOD,ALL,controller,CONTROLLER:128
in_port=30 actions=controller(reason=no_match,id=3),controller(max_len=9,userdata=01.02,pause)
in_port=3 actions=controller(max_len=64),output:NXM_NX_REG5[],output:reg1[0..15]
dl_src=FA:16:3E:00:00:01,dl_dst=01:00:00:00:00:00/01:00:00:00:00:00 actions=resubmit:4
dl_type=0x88cc,dl_src=*,reg1=010 actions=resubmit(,60),resubmit(3,61),resubmit(LOCAL,)
dl_vlan=4095 actions=strip_vlan,set_tunnel:0x65,output:2,output:3
dl_vlan=0 actions=mod_vlan_vid:7,mod_vlan_pcp:3,set_tunnel64:0x100000000
dl_vlan=5,dl_vlan_pcp=3 actions=strip_vlan,mod_vlan_vid:8
dl_vlan_pcp=0 actions=load:0x5->NXM_OF_VLAN_TCI[0..11]
dl_vlan=0xffff actions=mod_vlan_vid:9,mod_vlan_vid:10,NORMAL
vlan_tci=0x1000/0x1000 actions=load:0->NXM_OF_VLAN_TCI[],mod_vlan_vid:3
vlan_tci=0x0000/0x1fff actions=load:0x3->NXM_NX_REG5[],load:1->NXM_NX_REG6[0..15]
vlan_tci=0/0x1000 actions=load:0->NXM_OF_IN_PORT[],load:0x1->NXM_NX_REG3[0]
vlan_tci=0x0005/0x0fff actions=set_queue:4,output:1,pop_queue,enqueue:2:3
arp,arp_op=1,arp_spa=10.0.0.0/24,arp_tpa=10.0.0.9,arp_sha=fa:16:3e:00:00:00/ff:ff:ff:00:00:00 \
  actions=load:0x2->NXM_OF_ARP_OP[],move:NXM_NX_ARP_SHA[]->NXM_NX_ARP_THA[],\
  move:NXM_OF_ARP_SPA[]->NXM_OF_ARP_TPA[],load:0xfa163e000009->NXM_NX_ARP_SHA[],\
  load:0xa000009->NXM_OF_ARP_SPA[],move:NXM_OF_ETH_SRC[]->NXM_OF_ETH_DST[],\
  mod_dl_src:fa:16:3e:00:00:09,IN_PORT
rarp,nw_src=10.0.0.1,nw_dst=10.0.0.2,nw_proto=3,arp_tha=02:00:00:00:00:01 \
  actions=mod_dl_dst:02:00:00:00:00:02
ip,nw_src=10.1.2.3/16,nw_dst=10.0.0.1/255.0.0.255,nw_ttl=1 actions=dec_ttl,mod_nw_ttl:9
ip,nw_tos=40,nw_ecn=1 actions=mod_nw_tos:32,mod_nw_ecn:2,mod_nw_src:10.0.0.1,mod_nw_dst:10.0.0.2
ip,ip_dscp=46,ip_frag=no actions=set_field:10->ip_dscp,set_field:8->nw_tos
ip,ip_frag=yes actions=note:01.02.03,note:,note:0102030405060708
ip,ip_frag=first actions=set_field:5->pkt_mark,set_field:0x10/0xf0->reg2
ip,ip_frag=later actions=move:reg0[0..7]->reg1[24..31],move:in_port->reg2[0..15]
ipv6 actions=push:ipv6_src[],push:reg0[3..9],pop:reg1[0..6],pop:ipv6_dst[]
ipv6,nw_frag=not_later,nw_proto=47 actions=load:1->ipv6_dst[64..127]
ipv6,ipv6_src=2001:db8::/64,ipv6_dst=::1/::ffff,ipv6_label=0x12345 actions=drop
ipv6,ipv6_src=::/0,ipv6_dst=::/128,ipv6_label=0x10/0xf0 actions=drop
tcp,tp_src=22,tp_dst=0x1000/0xf000,tcp_flags=+syn-ack actions=mod_tp_src:1,mod_tp_dst:2
tcp6,tcp_flags=syn|ack actions=set_field:80->tcp_dst
tcp6,tcp_flags=0x802/0x8ff actions=drop
udp,tp_src=68,tp_dst=67 actions=mod_tp_dst:6767
udp6,udp_src=546,tp_dst=547 actions=set_field:1->udp_src
sctp,tp_dst=0x8000/0x8000 actions=set_field:9->sctp_dst
sctp6,sctp_src=9 actions=drop
icmp,icmp_type=8,icmp_code=0 actions=set_field:0->icmp_type
icmp6,icmp_type=135,icmp_code=0,nd_target=fe80::/10,nd_sll=02:00:00:00:00:01 actions=drop
icmp6,icmpv6_type=136,nd_target=2001:db8::5,nd_tll=02:00:00:00:00:01 actions=drop
reg0=1,reg1=0/0,reg2=0xffffffff/0xffffffff,reg3=0x1f/0xf0,reg15[4..7]=3 actions=drop
xreg1=0x100000002,xxreg3=0x5/0xff actions=set_field:0x1->xreg2,move:xxreg0->xxreg1
NXM_NX_REG6[]=5,NXM_OF_ETH_DST[]=0x020000000001 actions=load:7->OXM_OF_METADATA[]
metadata=0x5/0xf,pkt_mark=0x10/0x10 actions=write_metadata:0x1/0x3
tun_id=0x65,tun_src=192.0.2.1,tun_dst=192.0.2.0/24 actions=set_field:192.0.2.7->tun_dst
tun_ipv6_src=2001:db8::1 actions=clone(ct_clear,clone(output:1),resubmit(,3)),clone()
ip,reg5=3,nw_src=10.0.0.5 actions=conjunction(16,1/2),conjunction(4294967295,64/64)
ip,conj_id=16,ct_state=+new-est actions=ct(commit,zone=NXM_NX_REG6[0..15]),output:3
ip,ct_state=-trk actions=ct(table=72,zone=NXM_NX_REG6[0..15])
ip,ct_state=+est,ct_zone=7,ct_mark=0x1 \
  actions=ct(commit,zone=NXM_NX_REG6[0..15],exec(set_field:0x1->ct_mark))
ip,ct_state=new|trk,ct_mark=0/1,ct_label=0x10000000000000001/0xf000000000000000f \
  actions=ct(commit,force,zone=5,exec(load:0x1->NXM_NX_CT_LABEL[64..95],move:reg0->ct_mark))
tcp,ct_state=0x21/0x21 actions=ct(commit,alg=ftp)
udp,ct_state=+rel-rpl-inv+snat-dnat actions=ct(commit,alg=tftp),ct(table=9,nat)
ip,ct_state=+trk+est,ct_nw_src=10.0.0.0/8,ct_nw_dst=10.0.0.2,ct_nw_proto=6,ct_tp_src=1,\
  ct_tp_dst=0x10/0xfff0 actions=ct(commit,nat(src=10.0.0.1-10.0.0.9:1000-2000,random))
ipv6,ct_state=+trk+new,ct_ipv6_src=2001:db8::/32,ct_ipv6_dst=::1 \
  actions=ct(commit,nat(dst=[2001:db8::1]-[2001:db8::2]:80,persistent,hash))
ipv6 actions=ct(commit,nat(src=2001:db8::1),exec(set_field:1->ct_mark))
ip actions=ct(commit,nat(dst=10.0.0.1-10.0.0.1)),ct(commit,nat(src=0.0.0.0)),ct(commit,nat(src))
actions=learn(table=20,hard_timeout=300,priority=1,cookie=0x9,NXM_OF_VLAN_TCI[0..11],\
  NXM_OF_ETH_DST[]=NXM_OF_ETH_SRC[],load:0->NXM_OF_VLAN_TCI[],\
  load:NXM_NX_TUN_ID[]->NXM_NX_TUN_ID[],output:OXM_OF_IN_PORT[]),output:1
tcp actions=learn(idle_timeout=1,fin_idle_timeout=2,fin_hard_timeout=3,send_flow_rem,\
  delete_learned,limit=10,result_dst=reg0[3],eth_type=0x800,nw_proto=6,ip_dst=10.0.0.1,\
  in_port=LOCAL,eth_src=02:00:00:00:00:01,OXM_OF_TCP_DST[]=OXM_OF_TCP_SRC[],reg1[0..16]=0x10001,\
  load:0x20010db8000000000000000000000001->xxreg1)
";

/// Flows that OpenFlow 1.0 cannot carry as they are. Meter 1 must exist.
const MODERN: &str = "
vlan_vid=0x1000/0x1000 actions=pop_vlan,goto_table:60
vlan_vid=0 actions=push_vlan:0x8100,set_field:4101->vlan_vid,set_field:2->vlan_pcp,goto_table:58
vlan_vid=0x1007,vlan_pcp=1 actions=push_vlan:0x88a8,set_vlan_vid:4,set_vlan_pcp:1
in_port=9 actions=meter:1,set_field:0x65->tunnel_id,write_metadata:5,goto_table:59
actions=meter:1
ipv6 actions=set_field:2001:db8::1->ipv6_dst
";

/// Gives each flow its own priority, so that none replaces another.
fn prioritised(text: &str, first: usize) -> Vec<String> {
    let lines = text.trim().lines().zip(first..);
    lines.map(|(line, priority)| format!("priority={priority},{line}")).collect()
}

pub(crate) fn portable() -> Vec<String> {
    prioritised(PORTABLE, 1)
}

pub(crate) fn all() -> Vec<String> {
    [portable(), prioritised(MODERN, 1000)].concat()
}
