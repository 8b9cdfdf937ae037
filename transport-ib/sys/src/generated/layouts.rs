// Made by `regenerate`.
layouts! {
    union ibv_gid { raw global }
    struct ibv_device_attr { fw_ver node_guid sys_image_guid max_mr_size page_size_cap vendor_id vendor_part_id hw_ver max_qp max_qp_wr device_cap_flags max_sge max_sge_rd max_cq max_cqe max_mr max_pd max_qp_rd_atom max_ee_rd_atom max_res_rd_atom max_qp_init_rd_atom max_ee_init_rd_atom atomic_cap max_ee max_rdd max_mw max_raw_ipv6_qp max_raw_ethy_qp max_mcast_grp max_mcast_qp_attach max_total_mcast_qp_attach max_ah max_fmr max_map_per_fmr max_srq max_srq_wr max_srq_sge max_pkeys local_ca_ack_delay phys_port_cnt }
    struct ibv_port_attr { state max_mtu active_mtu gid_tbl_len port_cap_flags max_msg_sz bad_pkey_cntr qkey_viol_cntr pkey_tbl_len lid sm_lid lmc max_vl_num sm_sl subnet_timeout init_type_reply active_width active_speed phys_state link_layer flags port_cap_flags2 }
    struct ibv_async_event { element event_type }
    struct ibv_wc { wr_id status opcode vendor_err byte_len qp_num src_qp wc_flags pkey_index slid sl dlid_path_bits }
    struct ibv_mw_bind_info { mr addr length mw_access_flags }
    struct ibv_pd { context handle }
    struct ibv_mr { context pd addr length handle lkey rkey }
    struct ibv_mw { context pd rkey handle type_ }
    struct ibv_global_route { dgid flow_label sgid_index hop_limit traffic_class }
    struct ibv_ah_attr { grh dlid sl src_path_bits static_rate is_global port_num }
    struct ibv_srq_attr { max_wr max_sge srq_limit }
    struct ibv_srq_init_attr { srq_context attr }
    struct ibv_qp_cap { max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data }
    struct ibv_qp_init_attr { qp_context send_cq recv_cq srq cap qp_type sq_sig_all }
    struct ibv_qp_attr { qp_state cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num qp_access_flags cap ah_attr alt_ah_attr pkey_index alt_pkey_index en_sqd_async_notify sq_draining max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry alt_port_num alt_timeout rate_limit }
    struct ibv_sge { addr length lkey }
    struct ibv_send_wr { wr_id next sg_list num_sge opcode send_flags wr qp_type }
    struct ibv_recv_wr { wr_id next sg_list num_sge }
    struct ibv_mw_bind { wr_id send_flags bind_info }
    struct ibv_srq { context srq_context pd handle mutex cond events_completed }
    struct ibv_wq { context wq_context pd cq wq_num handle state wq_type post_recv mutex cond events_completed comp_mask }
    struct ibv_qp { context qp_context pd send_cq recv_cq srq handle qp_num state qp_type mutex cond events_completed }
    struct ibv_comp_channel { context fd refcnt }
    struct ibv_cq { context channel cq_context handle cqe mutex cond comp_events_completed async_events_completed }
    struct ibv_ah { context pd handle }
    struct ibv_device { _ops node_type transport_type name dev_name dev_path ibdev_path }
    struct ibv_context_ops { _compat_query_device _compat_query_port _compat_alloc_pd _compat_dealloc_pd _compat_reg_mr _compat_rereg_mr _compat_dereg_mr alloc_mw bind_mw dealloc_mw _compat_create_cq poll_cq req_notify_cq _compat_cq_event _compat_resize_cq _compat_destroy_cq _compat_create_srq _compat_modify_srq _compat_query_srq _compat_destroy_srq post_srq_recv _compat_create_qp _compat_query_qp _compat_modify_qp _compat_destroy_qp post_send post_recv _compat_create_ah _compat_destroy_ah _compat_attach_mcast _compat_detach_mcast _compat_async_event }
    struct ibv_context { device ops cmd_fd async_fd num_comp_vectors mutex abi_compat }
    struct ibv_sa_path_rec { dgid sgid dlid slid raw_traffic flow_label hop_limit traffic_class reversible numb_path pkey sl mtu_selector mtu rate_selector rate packet_life_time_selector packet_life_time preference }
    struct rdma_ib_addr { sgid dgid pkey }
    struct rdma_addr { addr }
    struct rdma_route { addr path_rec num_paths }
    struct rdma_event_channel { fd }
    struct rdma_cm_id { verbs channel context qp route ps port_num event send_cq_channel send_cq recv_cq_channel recv_cq srq pd qp_type }
    struct rdma_conn_param { private_data private_data_len responder_resources initiator_depth flow_control retry_count rnr_retry_count srq qp_num }
    struct rdma_ud_param { private_data private_data_len ah_attr qp_num qkey }
    struct rdma_cm_event { id listen_id event status param }
}
