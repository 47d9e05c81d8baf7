"""The languages that FineWeb-2 filtered by word list: those whose contamination score is above 0.1.

They are named here so that no other language needs a download to learn that it has no list.
Five of its 515 are left out, since their lists are empty and would reject nearly every page. So are Croatian and
Serbian in Latin letters, whose lists reject most true news of 200 words.
"""

_BY_SCRIPT = {
    "Arab": "acm aeb apc arq ars ary arz brh glk hac knc lki lrc min mzn ota shu skr tuk uzs zsm",
    "Cyrl": "gag inh kca koi lfn mns myv nio orv rmn rmy rue sgh tuk",
    "Deva": "anp awa doi dty kas mag mup new rjs sck",
    "Ethi": "tig",
    "Grek": "pnt rmn",
    "Hani": "hak lzh wuu",
    "Hebr": "hbo",
    "Mymr": "blk",
    "Tfng": "taq",
    "Thai": "kxm pww",
    "Tibt": "dzo",
    "Latn": """
        abs acf acn ade adh agw aha aim ain ajz akb ald alj aln alz amf ami amk ang anm aoz arb asg asm atb atd atj atq
        avk avn awi ayo ayr azz bam bar bbj bbk bdq ben bew bfo bhp biu bjn bjp bkl bku bkv blt bmq bmv bno bom bqj bsc
        btd bth btt bvc bvd byv bzj cbk ccp cdf cek cgc cgg cho cjk clu cly cmr cnk cnw cri crt csb csw ctd czt daa dag
        dbq ddg ddn dgz dhv diq dis diu dje dks dln drg dsh dtb dua due eka eml enm eri esi esk eto etu ewo ext fad fan
        ffm fit fro frp fud fue fuf fuh fuq fuv gag gbr gcf gcr gdg gmh gna gnb goa goh gom gos gsw guj gul hae haw hif
        hin hnn hns hop hrx hus huv hvn hwc ibg icr idu ifa ifu ile ina iqw iri ish ivb ivv jaa jam jmc kak kan kas kby
        kdr kea kei ker kgr khq khy kia kjb kje klt kmd kmk kmm kms kmy knc knx kny kog kos kpe kpq kqe kqo kri krj ksb
        ksc ksh ksp ktm ktu ktz kub kup kyu kzf kzj kzn lad laj lap ldi led lew lfn lhi lij lin llb lld lln lmk lmo lob
        loe loq lsi lud lwg lwo maf mak mar maw mbf mbj mcn mcp mer mev mfe mfg mfk mfy mgo mhi mhy mie min mkz mlu mmo
        mnk moa mog moh mpg mpt mqy mrg mrq mrv msb msc mtg mtj mua mui mus mwl myb myx mzk nap naq nbc nbu ncj ncl nct
        ncx ndh neb ngc nhe nhg nhk nhu nin niq njb njm njz nkf nki nla nlg nmw nmz non nov npi nre nrf nri nst nsu nuz
        nvm nyf nzm obo oke old omb ood ory oto otw pam pan pao pcd pcm pdc pdt pfe pfl phm pis pkb pls plw pmf pmx pov
        pri pse pss pui pwn qul qus quy quz qve qvo rap rar raw rcf rej rel ria rim rme rml rmn rmo rmq rmy rnl rop rub
        run rup saj sbd sbs sby scn sco sdc sdo sdq ses sgc smt snd soe sps srr sua suk swb swg swk syl szb szl taq tay
        tbl tcs tdx tkl tlb tlj tly tmc tpa tpw tqo tro trv tsc ttj ttq tui tuv twb twx txu urd uri ury vap vec vls vmk
        vot vut wbm wes whg wls wlx wmw wol xav xmm xmv xsb yas ybb yss yva zab zam zca zdj zea zne zom zpa zpg zpj zpm
        zpo zpq zyp
    """,
}
CONTAMINATED = frozenset(f"{code}_{script}" for script, codes in _BY_SCRIPT.items() for code in codes.split())
